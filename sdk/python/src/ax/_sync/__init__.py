"""The SDK without asyncio. All but `io` is generated from `_async`."""
