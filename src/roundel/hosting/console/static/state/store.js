// State that views draw. It lives apart from them, so that no drawing can lose it.

export class Store {
  #listeners = new Set();

  /** Gives the function that ends the subscription. */
  subscribe(listener) {
    this.#listeners.add(listener);
    return () => this.#listeners.delete(listener);
  }

  /** Assigns these fields, and tells the subscribers. */
  set(changes = {}) {
    Object.assign(this, changes);
    for (const listener of [...this.#listeners]) listener();
  }
}
