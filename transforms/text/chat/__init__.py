"""Tokenize chats with a chat template, and find the tokens that the loss mask trains.

`encoding.py` is the entry point, and `assembly.py` gives it the texts. Most chats are plain (`plain_chats.py`), and are
assembled a batch at a time from a layout that is found once for their roles (`fixed_layouts.py`, `placeholders.py`).

`rendering.py` renders the other chats in a helper process, which normalizes the messages (`messages.py`), runs the
template (`sandbox.py`) and finds the answers in its text (`answers.py`), once `layouts.py` or else `anchors.py` has
located the messages there.
"""
