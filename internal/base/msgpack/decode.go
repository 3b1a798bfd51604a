package msgpack

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"sync"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

// A dialect is a handle, and its decoders, which are costly to make.
type dialect struct {
	handle   codec.MsgpackHandle
	decoders sync.Pool
}

var lenient, strict = newDialect(false), newDialect(true)

func newDialect(refuseUnknownFields bool) *dialect {
	d := new(dialect)
	h := &d.handle
	h.WriteExt, h.Canonical, h.CheckCircularRef = true, true, true
	// By default `json` tags count too, and `json:"-"` would drop a field from the state.
	h.TypeInfos = codec.NewTypeInfos([]string{tagKey})
	h.ErrorIfNoField, h.ErrorIfNoArrayExpand = refuseUnknownFields, true
	// checkShape has vouched for lengths and depth. Growing in steps would be quadratic.
	h.MaxInitLen, h.MaxDepth = math.MaxInt32, math.MaxInt16
	d.decoders.New = func() any { return codec.NewDecoderBytes(nil, h) }
	return d
}

// Decode reads what Append wrote into the zero value that v points to. It skips
// fields that v's type does not have.
func Decode(data []byte, v any) error { return lenient.decodeExactly(data, v) }

// DecodeStrict is Decode, but refuses a field that v's type does not have.
func DecodeStrict(data []byte, v any) error { return strict.decodeExactly(data, v) }

// DecodeCommand is Decode for what AppendCommand wrote. It reads any bytes just as
// go-msgpack alone does.
func DecodeCommand(data []byte, v any) error { return lenient.decode(data, v) }

func (d *dialect) decode(data []byte, v any) error {
	if err := checkShape(data); err != nil {
		return err
	}
	return d.byLibrary(data, v)
}

func (d *dialect) byLibrary(data []byte, v any) error {
	decoder := d.decoders.Get().(*codec.Decoder)
	decoder.ResetBytes(data)
	if err := decoder.Decode(v); err != nil {
		return err
	}
	d.decoders.Put(decoder)
	return nil
}

func (d *dialect) decodeExactly(data []byte, pointer any) (err error) {
	v := reflect.ValueOf(pointer).Elem()
	r := rootOf(v.Type())
	if r.err != nil {
		return r.err
	}
	if err := checkShape(data); err != nil {
		return err
	}
	if !r.misread {
		return d.byLibrary(data, pointer)
	}
	defer func() { // as go-msgpack does, so that a bad query cannot stop a replica
		if p := recover(); p != nil {
			err = fmt.Errorf("decoding %v: a method panicked: %v", r.typ, p)
		}
	}()
	_, err = d.value(r.plan, data, v)
	return err
}

// nilMark stands for a nil slice or map to which a pointer leads, since a plain nil
// stands for a nil pointer. It is an empty one whose length takes more bytes than
// it needs, so any other reader of MessagePack takes it for empty.
func nilMark(p *plan) []byte {
	switch p.form {
	case formMap:
		return []byte{codeMap16, 0, 0}
	case formBytes:
		return []byte{codeBytes8 + 1, 0, 0}
	}
	return []byte{codeList16, 0, 0}
}

// value decodes the first value in data into v, which is zero, and returns the rest.
func (d *dialect) value(p *plan, data []byte, v reflect.Value) ([]byte, error) {
	f, rest := readHeader(data)
	switch {
	case data[0] == codeNil, p.isContainer() && bytes.HasPrefix(data, nilMark(p)):
		return rest, nil
	case !p.misread:
	case p.form == formPointer:
		v.Set(reflect.New(p.elem.typ))
		return d.value(p.elem, data, v.Elem())
	case p.form == formList && f.valuesEach == 1:
		return d.list(p, int(f.length), rest, v)
	case p.form == formMap && f.valuesEach == 2:
		return d.entries(p, int(f.length), rest, v)
	case p.form == formStruct && f.valuesEach == 2:
		return d.fields(p, int(f.length), rest, v)
	}
	rest = skip(data)
	return rest, d.byLibrary(data[:len(data)-len(rest)], v.Addr().Interface())
}

func (d *dialect) list(p *plan, n int, data []byte, v reflect.Value) (_ []byte, err error) {
	if v.Kind() == reflect.Slice {
		v.Set(reflect.MakeSlice(p.typ, n, n))
	} else if n > v.Len() {
		return nil, fmt.Errorf("%d values do not fit a %v", n, p.typ)
	}
	for i := 0; i < n && err == nil; i++ {
		data, err = d.value(p.elem, data, v.Index(i))
	}
	return data, err
}

func (d *dialect) entries(p *plan, n int, data []byte, v reflect.Value) (_ []byte, err error) {
	v.Set(reflect.MakeMapWithSize(p.typ, n))
	key, value := reflect.New(p.key.typ).Elem(), reflect.New(p.elem.typ).Elem()
	for range n {
		if p.key.form == formBinary && data[0] == codeNil { // in a key, nil is what MarshalBinary gave
			data, err = data[1:], key.Addr().Interface().(binaryCoder).UnmarshalBinary(nil)
		} else {
			data, err = d.value(p.key, data, key)
		}
		if err != nil {
			return nil, err
		}
		if data, err = d.value(p.elem, data, value); err != nil {
			return nil, err
		}
		v.SetMapIndex(key, value)
		key.SetZero()
		value.SetZero()
	}
	return data, nil
}

func (d *dialect) fields(p *plan, n int, data []byte, v reflect.Value) (_ []byte, err error) {
	for range n {
		name, value := readName(data)
		switch f := p.field(name); {
		case f == nil && d.handle.ErrorIfNoField:
			return nil, fmt.Errorf("%v has no field %.100q", p.typ, name)
		case f == nil || value[0] == codeNil:
			data = skip(value)
		default:
			if data, err = d.value(f.plan, value, f.allocate(v)); err != nil {
				return nil, within(f, err)
			}
		}
	}
	return data, nil
}

// allocate returns the field of a struct, and sets the embedded pointers on the way.
func (f *field) allocate(v reflect.Value) reflect.Value {
	for _, i := range f.index {
		if v.Kind() == reflect.Pointer && v.IsNil() {
			v.Set(reflect.New(v.Type().Elem()))
		}
		v = reflect.Indirect(v).Field(i)
	}
	return v
}
