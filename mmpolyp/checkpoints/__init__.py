"""Safe checkpoint loading, which executes no pickled code. Imports torch but no OpenMMLab model."""
