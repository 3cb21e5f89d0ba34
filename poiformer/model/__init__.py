"""The network, the engines that run it on a CPU or a GPU, and the model directory that stores it."""
