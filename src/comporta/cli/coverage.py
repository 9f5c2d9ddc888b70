from comporta.introspection.coverage import refused_as_spelt, unmatched

__all__ = ["refused_as_spelt", "unmatched"]
