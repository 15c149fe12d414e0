"""Each shop's help articles. Yours would be files: `await articles.of(caller).add(Path("help"))`."""

from roundel.knowledge import Document

ARTICLES: dict[str | None, list[Document]] = {
    "acme": [
        Document("returns", "You can return any item within 30 days for a full refund.", "Return policy"),
        Document("shipping", "Shipping is free, and delivery takes three to five days.", "Shipping"),
        Document("warranty", "Everything we sell has a warranty of two years, except against cliffs.", "Warranty"),
    ],
    "globex": [
        Document("returns", "You can return unopened items within 14 days for store credit.", "Return policy"),
        Document("shipping", "Shipping costs $9, and delivery takes one day.", "Shipping"),
        Document("warranty", "Our products have a warranty of 90 days.", "Warranty"),
    ],
}
