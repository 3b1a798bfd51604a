package msgpack

import (
	"errors"
	"reflect"
	"testing"
)

type (
	oldTree struct {
		Note     string
		Children []*oldTree
		ByKey    map[struct{ A int }]struct{ N int }
	}
	newTree struct {
		Note     string
		Weight   *int
		Children []*newTree
		ByKey    map[newKey]newValue
	}
	newKey   struct{ A, B int }
	newValue struct {
		N    int
		Note string // a name that is known elsewhere
	}
)

func TestOldAndNewTypesFindTheSameFieldAtAnyDepth(t *testing.T) {
	older, newer := SchemaOf(reflect.TypeFor[oldTree]()), SchemaOf(reflect.TypeFor[newTree]())
	common := newer.Fields.Intersect(older.Fields)
	for path, command := range map[string]newTree{
		"":              {Note: "a", Children: []*newTree{nil, {ByKey: map[newKey]newValue{{A: 1}: {N: 1}, {A: 2}: {}}}}},
		"Weight":        {Children: []*newTree{{Children: []*newTree{{Weight: new(0)}}}}},
		"ByKey.(key).B": {ByKey: map[newKey]newValue{{B: 1}: {}}},
		"ByKey.Note":    {ByKey: map[newKey]newValue{{}: {Note: "a"}}},
	} {
		data, err := AppendCommand(nil, &command)
		if err != nil {
			t.Fatal(err)
		}
		expect := func(err error, inForce bool) {
			t.Helper()
			got, ok := errors.AsType[*FieldError](err)
			if path == "" && err != nil || path != "" && (!ok || *got != FieldError{path, inForce}) {
				t.Errorf("%q gave %#v", path, err)
			}
		}
		expect(older.DecodeCommand(data, new(oldTree), common), false)
		expect(newer.DecodeCommand(data, new(newTree), common), false)
		expect(older.DecodeCommand(data, new(oldTree), newer.Fields), true)
		if err := errors.Join(older.DecodeCommand(data, new(oldTree), ""), newer.DecodeCommand(data, new(newTree), newer.Fields)); err != nil {
			t.Errorf("%q: %v", path, err)
		}
	}
}

func TestPanicInUnmarshalBinaryIsAnError(t *testing.T) {
	if err := Decode([]byte{codeShortMap | 1, codeNil, 1}, new(map[Prefixed]int)); err == nil {
		t.Error("it was decoded")
	}
}
