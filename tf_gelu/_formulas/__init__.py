"""The forms of GELU in stock ops, for wherever no kernel runs. `choose.py` picks among them."""
