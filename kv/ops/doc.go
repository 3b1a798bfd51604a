// Package ops is the vocabulary of the key-value store: slots, limits,
// operations, results and refusals. The store and its client share it, and it
// links no storage engine.
package ops
