"""RMSNorm folded into the GEMMs on either side of it."""
