"""Provider-independent operator definitions: schemas, geometry, inference and decompositions."""
