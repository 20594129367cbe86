"""The Python front end: TE, TIR and Relax, all by way of TIR."""
