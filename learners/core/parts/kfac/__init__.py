"""K-FAC (Martens and Grosse 2015): the part, its mathematics, and how it sees into a model."""
