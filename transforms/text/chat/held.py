"""Re-exports for modules that still import from here."""

from recordmill.transforms.text.chat.messages import chat_columns, with_exact_chats

__all__ = ["chat_columns", "with_exact_chats"]
