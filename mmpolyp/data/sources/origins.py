"""The patient that a file states in its DICOM tags, or that a directory above it names."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mmpolyp.data.io.dicom import read_dicom_header
from mmpolyp.data.io.images import NON_DICOM_IMAGE_SUFFIXES
from mmpolyp.data.splits.explicit_ids import is_patient_name
from mmpolyp.data.splits.pseudonym_keys import encrypt_code
from mmpolyp.data.splits.pseudonyms import encode_patient, format_pseudonym
from mmpolyp.utils.files import PathLike

# What de-identification tools write in every file.
_PLACEHOLDER_ID = re.compile(r'[\W_0x]*|anon(?:ym\w*[a-z])?|unknown|none|n/?a|removed', re.I)


def read_patient_code(path: PathLike) -> str | None:
    """Return the pseudonym for a DICOM file's PatientID, or None."""
    if os.path.splitext(path)[1].lower() in NON_DICOM_IMAGE_SUFFIXES or not read_dicom_header(path):
        return None
    import pydicom

    patient_id = ''
    with suppress(Exception):  # pydicom has no specific exception; the decoder reports the damage
        tags = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=['PatientID'])
        patient_id = str(tags.get('PatientID') or '').strip()
    if _PLACEHOLDER_ID.fullmatch(patient_id):
        return None
    return format_pseudonym(encrypt_code(encode_patient(patient_id)))


def find_patient_directory(path: PathLike, output_directory: Path) -> str | None:
    """Return the innermost component of ``path`` that is a patient's name, such as ``P04``.

    The ancestors of ``output_directory`` are not patients: ``/home/p123`` is a user's directory.
    """
    path, output_directory = Path(os.path.abspath(path)), output_directory.resolve()
    for directory in (path, *path.parents):
        if is_patient_name(directory.name) and not output_directory.is_relative_to(directory):
            return directory.name
    return None
