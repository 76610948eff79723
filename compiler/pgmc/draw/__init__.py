"""Pictures of a model, drawn by Graphviz."""

from pgmc.draw.annotations import SHADE_ONLY
from pgmc.draw.dot import GraphvizError
from pgmc.draw.picture import SUFFIXES, Picture
from pgmc.draw.views import VIEWS

__all__ = ["SHADE_ONLY", "SUFFIXES", "VIEWS", "GraphvizError", "Picture"]
