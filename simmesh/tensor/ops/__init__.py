"""The ops. Each primitive is one `Op`; the rest are composed from them."""
