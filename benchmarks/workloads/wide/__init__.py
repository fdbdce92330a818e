"""The wide suite: what people compile beyond dense Llamas. Widths are the real ones, and some depths are cut."""
