# For minutes of a GPU. A DINOv2 teacher labels the pool, is distilled into the real-time student,
# and is exported as large_model/.
_base_ = 'standard.py'

teacher = dict(size=336, batch_size=20, steps=3000, export=True)
student = dict(distillation=dict(loss_weight=4))
