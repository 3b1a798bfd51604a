package statedb

import (
	"errors"
	"fmt"
	"iter"
	"reflect"

	"github.com/rafthost/raft-host/internal/base/msgpack"
)

const maxTableNameBytes = 64

// A Table maps keys, in the order of their bytes, to values of type V. It is only a name
// and a type, so declare it once, as a variable of your package. Every shard has it, and it
// is empty until a command sets a key. V follows the rules for the types of [shard.Logic].
type Table[V any] struct {
	name string
	// stored is the name as it is in a stored key.
	stored string
	err    error
}

// NewTable declares a table. Its name is stored with each key, and is 1 to 64 bytes that
// are not zero. If the name or V is not allowed, every request that uses the table is
// rejected with the reason.
func NewTable[V any](name string) Table[V] {
	t := Table[V]{name: name, stored: tableOfApplication + name + tableEnd, err: msgpack.Check(reflect.TypeFor[V]())}
	if name == "" || len(name) > maxTableNameBytes || hasZero(name) {
		t.err = errors.New("a name is 1 to 64 bytes that are not zero")
	}
	return t
}

// open returns the view, which has failed if the table cannot be used.
func (t Table[V]) open(r Reader) *View {
	v := r.view()
	if t.stored == "" {
		t.err = errors.New("it was not made by NewTable")
	}
	if t.err != nil {
		v.fail(rejectedError{fmt.Errorf("table %.80q: %w", t.name, t.err)})
	}
	return v
}

func (t Table[V]) decode(v *View, data []byte, value *V) error {
	decode := msgpack.Decode
	if v.tx != nil {
		// A command that skipped a field would act otherwise than on a newer build, or lose it.
		decode = msgpack.DecodeStrict
	}
	if err := decode(data, value); err != nil {
		// The cause is not wrapped, so that a value's own decoder cannot make it a rejection.
		return fmt.Errorf("a value of table %q does not fit %v: %s", t.name, reflect.TypeFor[V](), err.Error())
	}
	return nil
}

// Get returns a copy of a key's value, or the zero value if it has none.
func (t Table[V]) Get(r Reader, key string) (value V, found bool) {
	v := t.open(r)
	var decoded V
	if stored, ok := v.storedKey(t.stored, key); ok && v.get(stored, func(data []byte) error { return t.decode(v, data, &decoded) }) {
		return decoded, true
	}
	return value, false
}

// Set stores a copy of a value under a key.
func (t Table[V]) Set(tx *Tx, key string, value V) {
	stored, ok := t.open(tx).storedKey(t.stored, key)
	if !ok {
		return
	}
	data, err := msgpack.Append(make([]byte, 0, 64), &value)
	if err != nil {
		tx.fail(rejectedError{fmt.Errorf("a value for table %q cannot be encoded: %w", t.name, err)})
		return
	}
	tx.change(key, stored, change{value: data})
}

// Delete removes a key, and reports whether it had a value.
func (t Table[V]) Delete(tx *Tx, key string) (found bool) {
	var c change
	stored, ok := t.open(tx).storedKey(t.stored, key)
	if found = ok && tx.get(stored, func(data []byte) error { c.deletedBytes = len(data); return nil }); found {
		tx.change(key, stored, c)
	}
	return found
}

// Scan yields the keys of a range, in rising order, with their values. The shard must own
// the whole range: see [View.Keys]. A command may change the table meanwhile, and the
// loop still sees it as it was at the loop's start.
func (t Table[V]) Scan(r Reader, keys Range) iter.Seq2[string, V] { return t.scan(r, keys, false) }

// ScanBackward is Scan in falling order.
func (t Table[V]) ScanBackward(r Reader, keys Range) iter.Seq2[string, V] {
	return t.scan(r, keys, true)
}

func (t Table[V]) scan(r Reader, keys Range, backward bool) iter.Seq2[string, V] {
	return func(yield func(string, V) bool) {
		v := t.open(r)
		v.scan(t.stored, keys, backward, func(key, data []byte) bool {
			var value V
			v.fail(t.decode(v, data, &value))
			return v.err == nil && yield(string(key), value)
		})
	}
}
