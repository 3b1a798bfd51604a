package msgpack

import (
	"encoding"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-msgpack/v2/codec"
)

const (
	tagKey = "codec"
	// maxEmbedding is how deep the decoder follows embedded structs.
	maxEmbedding = 13
)

// A plan says how one type is encoded.
type plan struct {
	typ       reflect.Type
	form      form
	key, elem *plan
	// fields are a struct's own and those of its embedded structs, sorted by name.
	fields   []*field
	embedded []embeddedPointer
	// misread says that go-msgpack may decode some part of the type wrongly.
	misread bool
}

type form uint8

const (
	formScalar form = iota
	formTime
	formBinary  // it has MarshalBinary and UnmarshalBinary
	formLibrary // it uses one of go-msgpack's own hooks, so that library encodes it
	formBytes
	formList
	formMap
	formPointer
	formStruct
)

type field struct {
	*plan
	name      string // as encoded
	goName    string // with the embedded structs that lead to it
	index     []int
	omitEmpty bool
}

// An embeddedPointer has no name of its own in the encoding. The decoder allocates
// it when one of its fields is not nil, so if all are nil or left out, the encoder
// writes the witness in a form that is not nil.
type embeddedPointer struct {
	index   []int
	fields  []*field
	witness *field
}

// A root is the plan of a type that is encoded by itself.
type root struct {
	*plan
	err error
}

var roots sync.Map // from reflect.Type to *root

func rootOf(t reflect.Type) *root {
	if r, ok := roots.Load(t); ok {
		return r.(*root)
	}
	r, c := new(root), compiler{}
	if r.plan, r.err = c.compile(t, t.String()); r.err == nil {
		c.markMisread()
	}
	roots.Store(t, r)
	return r
}

// Check refuses a type that would not come back from its encoding as it went in.
func Check(t reflect.Type) error { return rootOf(t).err }

func (p *plan) isContainer() bool {
	return p.form == formMap || (p.form == formList || p.form == formBytes) && p.typ.Kind() == reflect.Slice
}

func (p *plan) field(name []byte) *field {
	i, ok := slices.BinarySearchFunc(p.fields, string(name), func(f *field, name string) int { return strings.Compare(f.name, name) })
	if !ok {
		return nil
	}
	return p.fields[i]
}

type binaryCoder interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

func implements[I any](t reflect.Type) bool {
	return t.Kind() != reflect.Interface && (t.Implements(reflect.TypeFor[I]()) || reflect.PointerTo(t).Implements(reflect.TypeFor[I]()))
}

// A compiler holds the plans made so far, since a type may contain itself.
type compiler map[reflect.Type]*plan

func (c compiler) compile(t reflect.Type, path string) (_ *plan, err error) {
	if p := c[t]; p != nil {
		return p, nil
	}
	p := &plan{typ: t}
	c[t] = p
	switch {
	case t == reflect.TypeFor[time.Time]():
		p.form = formTime
	case t.Kind() != reflect.Pointer && implements[binaryCoder](t):
		p.form, err = formBinary, checkNotPromoted(t, path)
	default:
		err = c.compileParts(p, path)
	}
	if t.Kind() != reflect.Pointer && (implements[codec.Selfer](t) ||
		p.form != formBinary && (implements[codec.MissingFielder](t) || implements[codec.MapBySlice](t) || t == reflect.TypeFor[codec.Raw]())) {
		p.form = formLibrary
	}
	return p, err
}

func (c compiler) compileParts(p *plan, path string) (err error) {
	switch t := p.typ; t.Kind() {
	case reflect.Interface, reflect.Chan, reflect.Func, reflect.UnsafePointer, reflect.Complex64, reflect.Complex128:
		return fmt.Errorf("%s has the type %v, which cannot be encoded", path, t)
	case reflect.Pointer:
		if t.Elem().Kind() == reflect.Pointer {
			return fmt.Errorf("%s is a pointer to a pointer, and the encoding has only one nil: point to a struct that holds the second", path)
		}
		p.form = formPointer
	case reflect.Slice, reflect.Array:
		if p.form = formList; t.Elem() == reflect.TypeFor[byte]() {
			p.form = formBytes
		}
	case reflect.Map:
		if err := checkKey(t.Key(), path); err != nil {
			return err
		}
		p.form = formMap
		if p.key, err = c.compile(t.Key(), path); err != nil {
			return err
		}
	case reflect.Struct:
		p.form = formStruct
		return c.compileStruct(p, path)
	default:
		return nil
	}
	p.elem, err = c.compile(p.typ.Elem(), path)
	return err
}

// markMisread repeats until nothing changes, since a type may contain itself.
func (c compiler) markMisread() {
	for changed := true; changed; {
		changed = false
		for _, p := range c {
			if !p.misread && p.hasMisreadPart() {
				p.misread, changed = true, true
			}
		}
	}
}

func (p *plan) hasMisreadPart() bool {
	switch p.form {
	case formMap:
		return p.key.leaksInMap() || p.elem.leaksInMap() || p.elem.misread
	case formPointer:
		return p.elem.isContainer() || p.elem.misread
	case formList:
		return p.elem.misread
	case formStruct:
		return len(p.embedded) > 0 || slices.ContainsFunc(p.fields, func(f *field) bool { return f.misread })
	}
	return false
}

// leaksInMap reports whether one entry of a map can leak into the next. go-msgpack
// decodes all of a map's keys into one variable, and all its values into another,
// without clearing them. Structs then share their slices, maps and pointers, and
// inherit the fields that were left out.
func (p *plan) leaksInMap() bool {
	return p.form == formStruct || p.form == formBinary || p.form == formLibrary
}

// checkKey refuses a map whose keys would not be equal to themselves when decoded.
func checkKey(t reflect.Type, path string) error {
	switch {
	case t.Kind() == reflect.Pointer:
		return fmt.Errorf("%s has pointers for keys, which mean nothing on another host", path)
	case implements[binaryCoder](t):
	case t.Kind() == reflect.Array:
		return checkKey(t.Elem(), path)
	case t.Kind() == reflect.Struct:
		for f := range t.Fields() {
			if f.Name == "_" {
				continue
			}
			if f.Tag.Get(tagKey) == "-" {
				return fmt.Errorf("%s.%s is left out of a map's key, so that different keys would become one", path, f.Name)
			}
			if err := checkKey(f.Type, path+"."+f.Name); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkNotPromoted refuses a struct that embeds a time.Time, say. It inherits a
// MarshalBinary that knows nothing of its other fields.
func checkNotPromoted(t reflect.Type, path string) error {
	if t.Kind() != reflect.Struct {
		return nil
	}
	for f := range t.Fields() {
		switch {
		case !f.Anonymous || !implements[binaryCoder](f.Type):
		case t.NumField() > 1:
			return fmt.Errorf("%s embeds %v, whose MarshalBinary would drop the other fields: give that field a name", path, f.Type)
		case f.Type.Kind() != reflect.Pointer:
			return checkNotPromoted(f.Type, path+"."+f.Name)
		case panicsWhenZero(t):
			return fmt.Errorf("%s embeds %v, whose UnmarshalBinary would be called on nil: give that field a name", path, f.Type)
		}
	}
	return nil
}

// panicsWhenZero tells methods that are inherited through a nil pointer from a
// struct's own, which reflection cannot.
func panicsWhenZero(t reflect.Type) (panics bool) {
	defer func() { panics = recover() != nil }()
	_, _ = reflect.New(t).Interface().(binaryCoder).MarshalBinary()
	return false
}

func (c compiler) compileStruct(p *plan, path string) error {
	if _, err := c.addFields(p, p.typ, path, "", nil); err != nil {
		return err
	}
	slices.SortFunc(p.fields, func(a, b *field) int { return strings.Compare(a.name, b.name) })
	return nil
}

// addFields adds to p the fields of t, which is p's type or a struct embedded in it
// at an index. It returns one that could be the witness of a pointer to t, if any.
func (c compiler) addFields(p *plan, t reflect.Type, path, prefix string, at []int) (witness *field, err error) {
	if len(at) > maxEmbedding {
		return nil, fmt.Errorf("%s.%s is embedded more than %d deep: give that field a name", path, strings.TrimSuffix(prefix, "."), maxEmbedding)
	}
	for f := range t.Fields() {
		tag, goName, index := f.Tag.Get(tagKey), prefix+f.Name, slices.Concat(at, f.Index)
		name, options, _ := strings.Cut(tag, ",")
		inlined := f.Anonymous && name == ""
		var candidate *field
		switch {
		case tag == "-" || f.Name == "_":
		case inlined && f.Type.Kind() == reflect.Struct:
			candidate, err = c.addFields(p, f.Type, path, goName+".", index)
		case !f.IsExported():
			err = fmt.Errorf("%s.%s is not exported, and would be lost: export it, or tag it `codec:\"-\"`", path, goName)
		case inlined && f.Type.Kind() == reflect.Pointer && f.Type.Elem().Kind() == reflect.Struct:
			err = c.addEmbeddedPointer(p, f.Type.Elem(), path, goName, index)
		default:
			if name == "" {
				name = f.Name
			}
			candidate = &field{name: name, goName: goName, index: index, omitEmpty: slices.Contains(strings.Split(options, ","), "omitempty")}
			err = c.addField(p, candidate, f.Type, path)
		}
		if err != nil {
			return nil, err
		}
		if candidate != nil && candidate.form != formPointer && (witness == nil || witness.isContainer()) {
			witness = candidate
		}
	}
	return witness, nil
}

func (c compiler) addField(p *plan, f *field, t reflect.Type, path string) (err error) {
	for _, other := range p.fields {
		if other.name == f.name {
			return fmt.Errorf("%s.%s and %s are both encoded as %q, and one would be lost: rename one with a `codec` tag", path, f.goName, other.goName, f.name)
		}
	}
	p.fields = append(p.fields, f)
	f.plan, err = c.compile(t, path+"."+f.goName)
	return err
}

func (c compiler) addEmbeddedPointer(p *plan, t reflect.Type, path, goName string, index []int) error {
	first := len(p.fields)
	witness, err := c.addFields(p, t, path, goName+".", index)
	if err != nil {
		return err
	}
	if witness == nil {
		return fmt.Errorf("%s.%s is an embedded pointer with no field to show that it is set, and could come back nil: give it a name", path, goName)
	}
	p.embedded = append(p.embedded, embeddedPointer{index, slices.Clone(p.fields[first:]), witness})
	return nil
}
