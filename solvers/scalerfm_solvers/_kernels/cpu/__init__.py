"""The back end of fused SIMD loops."""
