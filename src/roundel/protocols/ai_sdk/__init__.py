"""The UI messages of Vercel's AI SDK, versions 6 and 7, and the stream that builds them."""
