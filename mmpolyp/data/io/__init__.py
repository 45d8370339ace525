"""Reading and writing image files and DICOM files."""
