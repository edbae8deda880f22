"""The operators of networks besides convolution and pooling."""
