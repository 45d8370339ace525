"""PPG's memory bank, prototypes and clustering loss: Zhang et al., MICCAI 2023, section 2.2."""

import torch
import torch.nn.functional as F
from mmengine.registry import MODELS
from torch import Tensor, nn

from mmpolyp.utils.errors import MMPolypError


@MODELS.register_module()
class PPGMemoryBank(nn.Module):
    """A memory bank of up to ``size`` unit feature vectors of length ``dim`` per class.

    A class's prototype is the normalised mean of its vectors. An empty class has no prototype.

    Args:
        update: The replacement rule for a full class. 'unique' is the paper's: a new vector
            replaces its nearest neighbour if it is less similar to the prototype. 'fifo' is the
            paper's ablation: it replaces the oldest vector.
    """

    def __init__(self, num_classes: int, dim: int, size: int = 50, update: str = 'unique') -> None:
        super().__init__()
        if update not in ('unique', 'fifo'):
            raise MMPolypError(f"PPGMemoryBank: update must be 'unique' or 'fifo', got {update!r}")
        self.size, self.update_rule = size, update
        self.register_buffer('vectors', torch.zeros(num_classes, size, dim))
        # The number of vectors that each class has received, including those not stored.
        self.register_buffer('seen', torch.zeros(num_classes, dtype=torch.long))

    def compute_prototypes(self) -> Tensor:
        """Return the (num_classes, dim) prototypes, with zeros for an empty class."""
        return F.normalize(self.vectors.sum(1))

    def fill(self, features: Tensor, labels: Tensor) -> None:
        """Replace the contents with the first ``size`` of the (N, dim) features of each class."""
        self.vectors.zero_()
        for label in range(len(self.seen)):
            vectors = F.normalize(features[labels == label][: self.size])
            self.vectors[label, : len(vectors)] = vectors
            self.seen[label] = len(vectors)

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Apply the update rule to each of the (N, dim) features, in order."""
        for feature, label in zip(F.normalize(features), labels.tolist(), strict=True):
            vectors = self.vectors[label]
            if self.update_rule == 'fifo' or self.seen[label] < self.size:
                vectors[self.seen[label] % self.size] = feature
            else:
                nearest_index, prototype = (vectors @ feature).argmax(), vectors.mean(0)
                if feature @ prototype < vectors[nearest_index] @ prototype:
                    vectors[nearest_index] = feature
            self.seen[label] += 1

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the clustering loss, averaged over the (N, dim) features.

        For a unit feature f of class c and prototypes p, it is
        ``|f - p_c| + sum over j != c of max(0, 1 - |f - p_j|)``. Empty classes are omitted.
        """
        prototypes = self.compute_prototypes().to(features)
        has_prototype = (self.seen > 0).to(features.device)
        distances = (F.normalize(features)[:, None] - prototypes).norm(dim=2)
        is_gt_class = F.one_hot(labels, len(prototypes)).bool()
        terms = torch.where(is_gt_class, distances, (1 - distances).relu()) * has_prototype
        return terms.sum() / max(len(features), 1)

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return each feature's cosine similarity to the nearest prototype, and its label."""
        similarities = F.normalize(features) @ self.compute_prototypes().T
        return similarities.masked_fill(self.seen == 0, -1).max(1)
