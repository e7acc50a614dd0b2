"""What all the models that users hold share, and the classifier of images."""
