"""The task energy: an energy of a whole support set, which sees what a sum over its rows cannot.

`statistics` pools a set into a vector, `corruptions` makes the negatives, and `contrast` trains the network.
"""
