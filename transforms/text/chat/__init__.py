"""Chats: their templates, the places of the assistant's turns, and their ids."""
