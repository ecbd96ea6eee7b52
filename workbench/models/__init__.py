"""The world models. Nothing here touches an environment, a file or an optimiser."""
