"""Label trees, Muon's axes and layer-wise rates."""
