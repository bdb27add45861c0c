"""Groups to gradients."""
