//! Mixture-of-experts layers.
