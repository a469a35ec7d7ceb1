"""Packing and decoding for the recurrent layers of hybrid models: Gated DeltaNet, Mamba-2 and short convolutions."""
