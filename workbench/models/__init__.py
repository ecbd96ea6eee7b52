"""DreamerV3's networks. Nothing here touches an environment, a file or an optimiser."""
