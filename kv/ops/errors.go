package ops

import (
	"errors"
	"fmt"
	"strconv"
)

// Limits of the store.
const (
	// MaxKeyBytes is the size limit of a key.
	MaxKeyBytes = 16 << 10
	// MaxValueBytes is the size limit of a value.
	MaxValueBytes = 8 << 20
	// MaxOps is the limit on a transaction's guards and operations together.
	MaxOps = 1 << 16
	// MaxPageEntries is the limit on the entries in a page.
	MaxPageEntries = 10_000
	// MaxPageBytes is the limit on the keys and values in a page, unless it has
	// only one entry.
	MaxPageBytes = 4 << 20
)

// ErrLowDisk turns away a write that could grow a shard, because too many of its
// hosts are low on disk. Reads, deletes and expiries still work. It is not a [Refusal]:
// the shard never saw this attempt, so it says nothing of earlier ones.
var ErrLowDisk = errors.New("a host of the key's shard is low on disk: only reads, deletes and expiries work")

// A Refusal is the store's reason for not doing something. Test for one with
// [errors.Is], or find it with [errors.As]. The numbers never change.
type Refusal uint8 //nolint:errname // a code, like syscall.Errno

// The refusals.
const (
	// ErrNotFound means that the key does not exist.
	ErrNotFound Refusal = iota + 1
	// ErrGuard means that a guard did not hold. It comes as a [GuardError].
	ErrGuard
	// ErrKeyTooLarge refuses a key over [MaxKeyBytes].
	ErrKeyTooLarge
	// ErrValueTooLarge refuses a value that is, or would grow, over [MaxValueBytes].
	ErrValueTooLarge
	// ErrTxnTooLarge refuses a transaction that has over [MaxOps] parts, whose
	// request or results are over 9 MiB, or that reads and writes over 64 MiB
	// of values.
	ErrTxnTooLarge
	// ErrCrossSlot refuses a transaction whose keys are in several slots, while the cluster is at level 1.
	ErrCrossSlot
	// ErrNotInteger refuses to increment a value that is not a 64-bit integer
	// in its shortest decimal form.
	ErrNotInteger
	// ErrOverflow refuses an increment whose sum does not fit in 64 bits.
	ErrOverflow
	// ErrInvalidExpiry refuses an expiry that does not fit in 64 bits.
	ErrInvalidExpiry
	// ErrInvalid refuses a request that makes no sense.
	ErrInvalid
	// ErrOverloaded refuses a transaction on large values because those that
	// reached its shard with it have already produced 128 MiB. Send it again, as
	// a new request.
	ErrOverloaded
	_ // the API gives this number to ErrLowDisk
	// ErrNotNumber refuses an IncrementFloat whose value or increment is not a
	// number within the range of an 80-bit float.
	ErrNotNumber
	// ErrNotFinite refuses an IncrementFloat whose sum would not be finite.
	ErrNotFinite
)

var refusalTexts = [...]string{
	ErrNotFound:      "key not found",
	ErrGuard:         "condition failed",
	ErrKeyTooLarge:   "key is over the limit of 16 KiB",
	ErrValueTooLarge: "value is over the limit of 8 MiB",
	ErrTxnTooLarge:   "transaction is too large",
	ErrCrossSlot:     "keys are in different slots: give them the same {tag}",
	ErrNotInteger:    "value is not a 64-bit integer",
	ErrOverflow:      "increment would overflow",
	ErrInvalidExpiry: "expiry is out of range",
	ErrInvalid:       "invalid request",
	ErrOverloaded:    "too many large values at once: try again",
	ErrNotNumber:     "value is not a valid float",
	ErrNotFinite:     "increment would produce NaN or Infinity",
}

// Error describes the refusal.
func (r Refusal) Error() string {
	if int(r) >= len(refusalTexts) || refusalTexts[r] == "" {
		return "refusal " + strconv.Itoa(int(r))
	}
	return refusalTexts[r]
}

// A GuardError says which guard stopped a transaction.
type GuardError struct {
	// Guard is its place in Txn.Guards.
	Guard int
	// Version is the version that its key has, or zero if the key is absent.
	Version uint64
}

// Error describes the key's state.
func (e *GuardError) Error() string {
	if e.Version == 0 {
		return fmt.Sprintf("%v: the key does not exist", ErrGuard)
	}
	return fmt.Sprintf("%v: the key is at version %d", ErrGuard, e.Version)
}

// Unwrap returns [ErrGuard].
func (e *GuardError) Unwrap() error { return ErrGuard }
