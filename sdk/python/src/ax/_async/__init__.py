"""The SDK for asyncio. `_sync` is generated from it, but for `io`."""
