"""Feature extraction: from a target stay and the user's other stays to the network's named inputs."""
