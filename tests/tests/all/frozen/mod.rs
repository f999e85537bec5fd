//! Frozen layers with fused sources.
