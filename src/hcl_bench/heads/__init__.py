"""Classifier heads on the layers of any network, independent of the loss."""
