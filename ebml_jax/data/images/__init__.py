"""Few-shot classification of images: catalogs of files → a store of pixels or features → episodes."""
