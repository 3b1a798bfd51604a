// Package kinds lets a host learn which shard.Kind is behind a state machine, and
// tell it which fields of a command are in force. Neither can go through the
// machine's methods, since an application may wrap both factory and machine.
package kinds

import (
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/rafthost/raft-host/internal/base/msgpack"
)

// A Link joins one replica to the typed state machine that its factory opened.
type Link struct {
	// Names are those of the kinds that the factory opened: none for a machine over
	// raw bytes, and otherwise nearly always one.
	Names []string
	// Fields are those of the kind's commands, or empty if several kinds differ in them.
	Fields msgpack.FieldSet
	// InForce is what the entry that is being applied allows, or empty if it does
	// not say. The host sets it before each Apply.
	InForce msgpack.FieldSet
}

// opening holds the link of each factory that is running.
//
// All that a wrapper passes from the host to Kind.Open is a shard.Info, which
// applications compare, encode and store, and so can have no hidden field. Instead
// each call gets its own copy of Info.Kind, and the address of that is the key.
var opening sync.Map // from *byte to *Link

// Open calls a factory, which must put the string that it is given in Info.Kind.
func Open(kind string, factory func(kind string)) *Link {
	link, kind := new(Link), strings.Clone(kind)
	opening.Store(unsafe.StringData(kind), link)
	defer opening.Delete(unsafe.StringData(kind))
	factory(kind)
	return link
}

// attaching orders the kinds that one factory opens on several goroutines.
var attaching sync.Mutex

// Attach is called by Kind.Open with its Info.Kind. If no host made that Info, the
// link leads nowhere.
func Attach(kind, name string, fields msgpack.FieldSet) *Link {
	found, ok := opening.Load(unsafe.StringData(kind))
	if !ok || kind == "" {
		return new(Link)
	}
	attaching.Lock()
	defer attaching.Unlock()
	link := found.(*Link)
	if len(link.Names) == 0 {
		link.Fields = fields
	} else if link.Fields != fields {
		link.Fields = ""
	}
	if !slices.Contains(link.Names, name) {
		link.Names = append(link.Names, name)
	}
	return link
}

var declared sync.Map // the set of names

// Declare notes that the program has made a Kind of this name.
func Declare(name string) { declared.Store(name, nil) }

// Declared reports whether the program has made a Kind of this name.
func Declared(name string) bool {
	_, ok := declared.Load(name)
	return ok
}
