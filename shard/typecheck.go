package shard

import (
	"encoding"
	"fmt"
	"reflect"
	"strings"
)

const tagKey = "codec"

// checkRequest also refuses a pointer, which any caller could send as nil, to
// make Apply panic on every replica.
func checkRequest(t reflect.Type) error {
	if t.Kind() == reflect.Pointer {
		return fmt.Errorf("a command or a query cannot be a pointer: use %v", t.Elem())
	}
	return checkType(t)
}

// checkType refuses a type that would not come back from its encoding as it went
// in. The encoder itself drops such parts in silence.
func checkType(t reflect.Type) error {
	return typeWalk{}.check(t, t.String())
}

// A typeWalk is the set of types already seen, since a type may contain itself.
type typeWalk map[reflect.Type]bool

type binaryCoder interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

func encodesItself(t reflect.Type) bool {
	coder := reflect.TypeFor[binaryCoder]()
	return t.Kind() != reflect.Interface && (t.Implements(coder) || reflect.PointerTo(t).Implements(coder))
}

// checkNotPromoted refuses a struct that embeds a time.Time, say. It inherits a
// MarshalBinary that knows nothing of its other fields.
func checkNotPromoted(t reflect.Type, path string) error {
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t.Kind() != reflect.Struct || t.NumField() < 2 {
		return nil
	}
	for f := range t.Fields() {
		if f.Anonymous && encodesItself(f.Type) {
			return fmt.Errorf("%s embeds %v, whose MarshalBinary would drop the other fields: give that field a name", path, f.Type)
		}
	}
	return nil
}

func (seen typeWalk) check(t reflect.Type, path string) error {
	if seen[t] {
		return nil
	}
	seen[t] = true
	if encodesItself(t) {
		return checkNotPromoted(t, path)
	}
	switch t.Kind() {
	case reflect.Interface, reflect.Chan, reflect.Func, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		return fmt.Errorf("%s has the type %v, which cannot be encoded", path, t)
	case reflect.Pointer, reflect.Slice, reflect.Array:
		return seen.check(t.Elem(), path)
	case reflect.Map:
		if t.Key().Kind() == reflect.Pointer {
			return fmt.Errorf("%s has pointers for keys, which mean nothing on another host", path)
		}
		if err := seen.check(t.Key(), path); err != nil {
			return err
		}
		return seen.check(t.Elem(), path)
	case reflect.Struct:
		return seen.checkFields(t, path)
	}
	return nil
}

func (seen typeWalk) checkFields(t reflect.Type, path string) error {
	for f := range t.Fields() {
		tag, path := f.Tag.Get(tagKey), path+"."+f.Name
		name, _, _ := strings.Cut(tag, ",")
		inlined := f.Anonymous && name == "" && f.Type.Kind() == reflect.Struct
		if tag == "-" || f.Name == "_" {
			continue
		}
		if !f.IsExported() && !inlined {
			return fmt.Errorf("%s is not exported, and would be lost: export it, or tag it `codec:\"-\"`", path)
		}
		if err := seen.check(f.Type, path); err != nil {
			return err
		}
	}
	return nil
}
