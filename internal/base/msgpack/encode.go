package msgpack

import (
	"bytes"
	"cmp"
	"encoding"
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

// Append appends the value that v points to. It refuses what Decode would.
func Append(b []byte, v any) ([]byte, error) { return encoder{buf: b}.encode(v) }

// AppendCommand is Append for a value that hosts of different versions must all
// read alike. It leaves out every field that is zero, so that a host can tell that a
// field which it does not know is in use. It refuses a pointer to a nil slice or
// map, which go-msgpack alone reads as a pointer to an empty one.
func AppendCommand(b []byte, v any) ([]byte, error) { return encoder{buf: b, command: true}.encode(v) }

type encoder struct {
	buf     []byte
	command bool
}

// A fieldError says where in a value an error arose.
type fieldError struct {
	path  string
	cause error
}

func (e *fieldError) Error() string { return e.path + ": " + e.cause.Error() }
func (e *fieldError) Unwrap() error { return e.cause }

// maxPathBytes keeps the path short in an error from deep within a value.
const maxPathBytes = 200

func within(f *field, err error) error {
	inner, ok := errors.AsType[*fieldError](err)
	if !ok {
		return &fieldError{f.goName, err}
	}
	if len(inner.path) < maxPathBytes {
		inner.path = f.goName + "." + inner.path
	}
	return inner
}

func (e encoder) encode(pointer any) (_ []byte, err error) {
	v := reflect.ValueOf(pointer)
	r := rootOf(v.Type().Elem())
	if r.err != nil {
		return nil, r.err
	}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("encoding %v: a method panicked: %v", r.typ, p)
		}
	}()
	if v.IsNil() {
		return append(e.buf, codeNil), nil
	}
	if err := e.value(r.plan, v.Elem(), 0, false); err != nil {
		return nil, fmt.Errorf("encoding %v: %w", r.typ, err)
	}
	return e.buf, nil
}

// value appends v. With present it does not write nil, which would make the decoder
// leave the pointer that leads to v nil.
func (e *encoder) value(p *plan, v reflect.Value, depth int, present bool) error {
	if depth > maxDepth {
		return errTooDeep
	}
	if p.isContainer() && v.IsNil() {
		return e.nilContainer(p, present)
	}
	switch p.form {
	case formScalar:
		e.buf = appendScalar(e.buf, v)
	case formTime:
		if t, _ := reflect.TypeAssert[time.Time](v); t.IsZero() && !present {
			e.buf = append(e.buf, codeNil)
		} else {
			e.buf = appendTime(e.buf, t)
		}
	case formBinary:
		return e.binary(v, present)
	case formLibrary:
		return e.byLibrary(v, depth, present)
	case formBytes:
		if v.Kind() == reflect.Array {
			v = addressable(v)
		}
		e.buf = appendBytes(e.buf, v.Bytes())
	case formList:
		e.buf = appendCount(e.buf, codeShortList, codeList16, v.Len())
		for i := range v.Len() {
			if err := e.value(p.elem, v.Index(i), depth+1, false); err != nil {
				return err
			}
		}
	case formMap:
		return e.entries(p, v, depth)
	case formPointer:
		if !v.IsNil() {
			return e.value(p.elem, v.Elem(), depth, true)
		}
		e.buf = append(e.buf, codeNil)
	case formStruct:
		return e.fields(p, v, depth, false)
	}
	return nil
}

func (e *encoder) nilContainer(p *plan, present bool) error {
	switch {
	case !present:
		e.buf = append(e.buf, codeNil)
	case e.command:
		return errors.New("a command cannot hold a pointer to a nil slice or map: make it an empty one")
	default:
		e.buf = append(e.buf, nilMark(p)...)
	}
	return nil
}

func addressable(v reflect.Value) reflect.Value {
	if v.CanAddr() {
		return v
	}
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	return copied
}

func marshal(v reflect.Value) ([]byte, error) {
	return addressable(v).Addr().Interface().(encoding.BinaryMarshaler).MarshalBinary()
}

func (e *encoder) binary(v reflect.Value, present bool) (err error) {
	var data []byte
	if k := v.Kind(); present || k != reflect.Slice && k != reflect.Map || !v.IsNil() {
		data, err = marshal(v)
	}
	// For nil the decoder sets the zero value, and does not call UnmarshalBinary.
	if data == nil && !present && v.IsZero() {
		e.buf = append(e.buf, codeNil)
	} else {
		e.buf = appendBytes(e.buf, data)
	}
	return err
}

func (e *encoder) byLibrary(v reflect.Value, depth int, present bool) error {
	var data []byte
	if err := codec.NewEncoderBytes(&data, &lenient.handle).Encode(addressable(v).Addr().Interface()); err != nil {
		return err
	}
	if _, err := skipValue(data, depth); err != nil {
		return err
	}
	if present && data[0] == codeNil {
		return fmt.Errorf("a pointer to a %v that encodes itself as nil would come back nil", v.Type())
	}
	e.buf = append(e.buf, data...)
	return nil
}

// entries appends a map in the order of its keys, so that equal maps give equal bytes.
func (e *encoder) entries(p *plan, v reflect.Value, depth int) error {
	type entry struct {
		key, value reflect.Value
		encodedKey []byte
	}
	entries, keys := make([]entry, 0, v.Len()), encoder{command: e.command}
	for key, value := range v.Seq2() {
		start := len(keys.buf)
		if err := keys.key(p.key, key, depth+1); err != nil {
			return err
		}
		entries = append(entries, entry{key, value, keys.buf[start:]})
	}
	slices.SortFunc(entries, func(a, b entry) int {
		if order := compareScalars(a.key, b.key); order != 0 {
			return order
		}
		return bytes.Compare(a.encodedKey, b.encodedKey)
	})
	start := len(e.buf)
	e.buf = appendCount(e.buf, codeShortMap, codeMap16, len(entries))
	for i, entry := range entries {
		if i > 0 && bytes.Equal(entry.encodedKey, entries[i-1].encodedKey) {
			return fmt.Errorf("two keys of a %v have one encoding, as equal times in different zones do", p.typ)
		}
		e.buf = append(e.buf, entry.encodedKey...)
		if err := e.inMap(p.elem, entry.value, depth+1); err != nil {
			return err
		}
	}
	if e.command && len(entries) > 1 && (p.key.cannotClear() || p.elem.cannotClear()) {
		return checkNoLeak(e.buf[start:], v)
	}
	return nil
}

// inMap appends a map's key or value. In a command, a struct first sets all its
// fields to nil, which clears what go-msgpack has left there from the entry before.
func (e *encoder) inMap(p *plan, v reflect.Value, depth int) error {
	if e.command && p.form == formStruct && depth <= maxDepth {
		return e.fields(p, v, depth, true)
	}
	return e.value(p, v, depth, false)
}

// cannotClear reports whether a leak between a map's entries is beyond inMap's help.
func (p *plan) cannotClear() bool {
	return p.leaksInMap() && (p.form != formStruct || len(p.embedded) > 0)
}

// checkNoLeak makes sure that go-msgpack decodes data to the map v.
func checkNoLeak(data []byte, v reflect.Value) error {
	decoded := reflect.New(v.Type()).Interface()
	if err := DecodeCommand(data, decoded); err != nil {
		return err
	}
	want, err := Append(nil, addressable(v).Addr().Interface())
	if got, _ := Append(nil, decoded); err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("in a command, the entries of this %v would be mixed up: use pointers for its values, or a slice", v.Type())
	}
	return err
}

func (e *encoder) key(p *plan, v reflect.Value, depth int) error {
	if p.form != formBinary {
		return e.inMap(p, v, depth)
	}
	data, err := marshal(v)
	switch {
	case v.Kind() == reflect.String && string(data) == v.String():
		e.buf = appendString(e.buf, v.String()) // as go-msgpack writes it
	case data == nil:
		e.buf = append(e.buf, codeNil)
	default:
		e.buf = appendBytes(e.buf, data)
	}
	return err
}

// compareScalars returns zero for values of other kinds.
func compareScalars(a, b reflect.Value) int {
	switch {
	case a.Kind() == reflect.String:
		return cmp.Compare(a.String(), b.String())
	case a.CanInt():
		return cmp.Compare(a.Int(), b.Int())
	case a.CanUint():
		return cmp.Compare(a.Uint(), b.Uint())
	case a.CanFloat():
		return cmp.Compare(a.Float(), b.Float())
	}
	return 0
}

// in returns the field of a struct, or no value if an embedded pointer on the way is nil.
func (f *field) in(v reflect.Value) reflect.Value { return fieldAt(v, f.index) }

func fieldAt(v reflect.Value, index []int) reflect.Value {
	for _, i := range index {
		if v = reflect.Indirect(v); !v.IsValid() {
			break
		}
		v = v.Field(i)
	}
	return v
}

func (e *encoder) fields(p *plan, v reflect.Value, depth int, clearFirst bool) error {
	witnesses := e.witnesses(p, v, depth)
	written := make([]*field, 0, 16)
	for _, f := range p.fields {
		if !e.omits(f, f.in(v)) || slices.Contains(witnesses, f) {
			written = append(written, f)
		}
	}
	var cleared []*field
	if clearFirst {
		cleared = p.fields
	}
	e.buf = appendCount(e.buf, codeShortMap, codeMap16, len(cleared)+len(written))
	for _, f := range cleared {
		e.buf = append(appendString(e.buf, f.name), codeNil)
	}
	for _, f := range written {
		e.buf = appendString(e.buf, f.name)
		if value := f.in(v); !value.IsValid() {
			e.buf = append(e.buf, codeNil)
		} else if err := e.value(f.plan, value, depth+1, slices.Contains(witnesses, f)); err != nil {
			return within(f, err)
		}
	}
	return nil
}

// witnesses returns the fields that must be written to show that an embedded
// pointer is set, because nothing else would.
func (e *encoder) witnesses(p *plan, v reflect.Value, depth int) (witnesses []*field) {
	shows := func(f *field) bool {
		value := f.in(v)
		if e.omits(f, value) || !value.IsValid() {
			return slices.Contains(witnesses, f)
		}
		if !isZero(f.plan, value) {
			return true
		}
		trial := encoder{command: e.command}
		return slices.Contains(witnesses, f) || trial.value(f.plan, value, depth+1, false) != nil || trial.buf[0] != codeNil
	}
	for _, pointer := range p.embedded { // inner ones come first
		if target := fieldAt(v, pointer.index); target.IsValid() && !target.IsNil() && !slices.ContainsFunc(pointer.fields, shows) {
			witnesses = append(witnesses, pointer.witness)
		}
	}
	return witnesses
}

// omits leaves out only what the decoder would put back: the zero value. So an
// empty map is written in spite of omitempty, or it would come back nil.
func (e *encoder) omits(f *field, v reflect.Value) bool {
	switch {
	case !e.command && !f.omitEmpty:
		return false
	case !v.IsValid():
		return true
	}
	return isZero(f.plan, v) && (e.command || libraryOmitsZero(v))
}

// libraryOmitsZero reports whether go-msgpack takes a zero value for an empty one.
func libraryOmitsZero(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Array:
		return v.Len() == 0
	case reflect.Struct:
		if v.CanAddr() {
			v = v.Addr()
		}
		if z, ok := reflect.TypeAssert[interface{ IsZero() bool }](v); ok {
			return z.IsZero()
		}
		v = reflect.Indirect(v)
		return v.Type().Comparable() && v.IsZero()
	}
	return true
}

// isZero differs from [reflect.Value.IsZero] in that a negative zero is not zero, and
// that it looks only at what is encoded.
func isZero(p *plan, v reflect.Value) bool {
	switch {
	case v.CanFloat():
		return math.Float64bits(v.Float()) == 0
	case p.form == formTime:
		t, _ := reflect.TypeAssert[time.Time](v)
		return t.IsZero()
	case p.form == formList && v.Kind() == reflect.Array:
		for i := range v.Len() {
			if !isZero(p.elem, v.Index(i)) {
				return false
			}
		}
		return true
	case p.form == formStruct:
		return !slices.ContainsFunc(p.embedded, func(e embeddedPointer) bool {
			target := fieldAt(v, e.index)
			return target.IsValid() && !target.IsNil()
		}) && !slices.ContainsFunc(p.fields, func(f *field) bool {
			value := f.in(v)
			return value.IsValid() && !isZero(f.plan, value)
		})
	}
	return v.IsZero()
}
