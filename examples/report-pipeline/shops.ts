// Stands in for the service that each shop's till reports to.

/** One thing that a shop sold. */
export interface Sale {
  receipt: string;
  day: string;
  product: string;
  cents: number;
}

const PRICES = { eggs: 310, flour: 420, honey: 650, oats: 255 };

export const shops = Array.from({ length: 12 }, (_, index) => `shop-${index + 1}`);

/** Streams what a shop sold on one day. */
export async function* salesOf(shop: string, day: string): AsyncGenerator<Sale> {
  for (const [product, cents] of Object.entries(PRICES)) {
    for (let count = 0; count < 50; count++)
      yield { receipt: `${day}:${shop}:${product}:${count}`, day, product, cents };
  }
}
