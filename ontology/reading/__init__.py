"""Place an abstract or a whole paper in the taxonomy, with the sentence behind each option."""

from advgen.ontology.reading.files import load_paper
from advgen.ontology.reading.reader import Reading, read_text

__all__ = ["Reading", "load_paper", "read_text"]
