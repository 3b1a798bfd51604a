package msgpack

import (
	"fmt"
	"hash/crc32"
	"maps"
	"reflect"
	"slices"
	"sort"
)

// A FieldSet is a set of fields of a command, at any depth. Each is the CRC-32 of
// its path, in four bytes, big-endian and sorted. It has at least the empty path,
// so the empty string can mean that there is no set.
type FieldSet string

const (
	hashBytes = 4
	// maxFields bounds a FieldSet, which goes in every entry of a shard's log.
	maxFields = 4096
)

func hashOf(path string) FieldSet {
	return FieldSet(bigEndian.AppendUint32(nil, crc32.ChecksumIEEE([]byte(path))))
}

func (s FieldSet) at(i int) FieldSet { return s[i*hashBytes:][:hashBytes] }

func (s FieldSet) has(hash FieldSet) bool {
	n := len(s) / hashBytes
	i := sort.Search(n, func(i int) bool { return s.at(i) >= hash })
	return i < n && s.at(i) == hash
}

// Intersect returns the fields that are in both sets, or s if there is no other set.
func (s FieldSet) Intersect(other FieldSet) FieldSet {
	if other == s || other == "" {
		return s
	}
	var both []byte
	for i := range len(s) / hashBytes {
		if other.has(s.at(i)) {
			both = append(both, s.at(i)...)
		}
	}
	return FieldSet(both)
}

// A Schema is the fields of a command's type.
type Schema struct {
	root *place
	// Fields is empty if the type has no struct, or more than 4,096 fields.
	Fields FieldSet
}

// A place is where a value can stand in a command. Pointers, slices and a map's
// values add nothing to its path, and a type within itself has its outer path.
type place struct {
	*plan
	path       string
	key, inner *place
	byName     map[string]*place
}

// SchemaOf returns the zero Schema for a type that Check refuses.
func SchemaOf(t reflect.Type) Schema {
	r := rootOf(t)
	if r.err != nil {
		return Schema{}
	}
	b := schemaBuilder{hashes: map[FieldSet]bool{}, outer: map[*plan]*place{}}
	s := Schema{root: b.place(r.plan, "")}
	if b.fields > maxFields {
		return Schema{}
	}
	for _, hash := range slices.Sorted(maps.Keys(b.hashes)) {
		s.Fields += hash
	}
	return s
}

type schemaBuilder struct {
	hashes map[FieldSet]bool
	fields int
	outer  map[*plan]*place
}

func (b *schemaBuilder) place(p *plan, path string) *place {
	if b.outer[p] != nil || b.fields > maxFields {
		return b.outer[p]
	}
	at := &place{plan: p, path: path}
	b.outer[p] = at
	defer delete(b.outer, p)
	switch p.form {
	case formMap:
		at.key, at.inner = b.place(p.key, join(path, "(key)")), b.place(p.elem, path)
	case formList, formPointer:
		at.inner = b.place(p.elem, path)
	case formStruct:
		b.hashes[hashOf("")], at.byName = true, map[string]*place{}
		for _, f := range p.fields {
			b.fields++
			b.hashes[hashOf(join(path, f.name))] = true
			at.byName[f.name] = b.place(f.plan, join(path, f.name))
		}
	}
	return at
}

func join(path, name string) string {
	if path == "" {
		return name
	}
	return path + "." + name
}

// A FieldError is about a field that a command sets.
type FieldError struct {
	// Path is the field's name, after those of the structs that hold it.
	Path string
	// InForce says that the field is allowed, but that the type does not have it.
	// Otherwise it is not allowed, which every version of the type finds alike.
	InForce bool
}

func (e *FieldError) Error() string { return fmt.Sprintf("the command sets the field %.200q", e.Path) }

// DecodeCommand is the function of that name for a command that may set only the
// fields in force, unless there is no such set. Any other gives a [FieldError].
func (s Schema) DecodeCommand(data []byte, v any, inForce FieldSet) error {
	if inForce == "" || s.root == nil {
		return DecodeCommand(data, v)
	}
	if inForce == s.Fields {
		if strict.decode(data, v) == nil {
			return nil
		}
		reflect.ValueOf(v).Elem().SetZero()
	}
	if err := checkShape(data); err != nil {
		return err
	}
	if _, err := s.root.check(data, inForce); err != nil {
		return err
	}
	return lenient.byLibrary(data, v)
}

// check goes through the first value in data, and returns the rest.
func (at *place) check(data []byte, inForce FieldSet) (_ []byte, err error) {
	switch f, rest := readHeader(data); {
	case at.form == formPointer:
		return at.inner.check(data, inForce)
	case at.form == formList && f.valuesEach != 0, at.form == formMap && f.valuesEach == 2:
		for i := uint64(0); i < f.length*f.valuesEach && err == nil; i++ {
			if at.form == formMap && i%2 == 0 {
				rest, err = at.key.check(rest, inForce)
			} else {
				rest, err = at.inner.check(rest, inForce)
			}
		}
		return rest, err
	case at.form == formStruct && f.valuesEach == 2:
		for i := uint64(0); i < f.length && err == nil; i++ {
			rest, err = at.checkField(rest, inForce)
		}
		return rest, err
	}
	return skip(data), nil
}

func (at *place) checkField(data []byte, inForce FieldSet) ([]byte, error) {
	name, value := readName(data)
	if value[0] == codeNil { // it is zero to those who know it
		return value[1:], nil
	}
	path, inner := join(at.path, string(name)), at.byName[string(name)]
	if allowed := inForce.has(hashOf(path)); !allowed || inner == nil {
		return nil, &FieldError{path, allowed}
	}
	return inner.check(value, inForce)
}
