"""The engines that generate."""
