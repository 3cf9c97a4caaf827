"""The results and the speed of segmentation."""
