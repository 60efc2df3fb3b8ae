"""All code that looks inside a jaxpr. It knows JAX's primitives by name, so check it first when a new jax comes out."""
