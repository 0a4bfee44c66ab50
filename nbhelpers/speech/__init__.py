"""Audio, manifests, CitriNet, CTC decoding and word error rate."""
