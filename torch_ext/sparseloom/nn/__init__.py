"""Graph layers with the arguments, parameters and results of PyTorch Geometric's."""

from sparseloom.nn._gat import GATConv, GATv2Conv
from sparseloom.nn._gcn import GCNConv
from sparseloom.nn._gine import GINEConv
from sparseloom.nn._sage import SAGEConv
from sparseloom.nn._transformer import TransformerConv

__all__ = ["GATConv", "GATv2Conv", "GCNConv", "GINEConv", "SAGEConv", "TransformerConv"]
