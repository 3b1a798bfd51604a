// Package access decides who may use a host's listeners: bearer tokens with roles and
// key prefixes, the audit log, TLS, the rule for listeners off loopback, and the checks
// that keep web pages out.
package access

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// A Role is what a token allows. Each role includes those before it.
type Role uint8

const (
	// None is the role of a caller without a valid token.
	None Role = iota
	// Monitor allows status, metrics and the console, and shows no key or value.
	Monitor
	// Read also allows reading data.
	Read
	// Write also allows changing data.
	Write
	// Admin also allows changing the cluster.
	Admin
)

var roleNames = [...]string{None: "none", Monitor: "monitor", Read: "read", Write: "write", Admin: "admin"}

// String returns the role's name as a token file spells it.
func (r Role) String() string { return roleNames[r] }

const (
	minTokenChars = 16
	maxTokenChars = 1024
	maxNameChars  = 64
	// maxPrefixes bounds the work for each key of a request.
	maxPrefixes = 64
	lineForm    = `"ROLE TOKEN [name=NAME] [prefix=PREFIX]..."`
)

type tokenHash = [sha256.Size]byte

func hashToken(token string) tokenHash { return sha256.Sum256([]byte(token)) }

// A grant is what one token allows. It never changes.
type grant struct {
	hash tokenHash
	name string
	role Role
	// prefixes, unless nil, limit the role to the keys that begin with one of them. They are
	// sorted, none is empty, and none begins with another.
	prefixes []string
}

// anonymous is the grant of every caller while no tokens are asked for.
var anonymous = &grant{name: "anonymous", role: Admin}

// tokenSet is a set of bearer tokens. Looking up by hash keeps the time taken
// independent of how much of a guess is right.
type tokenSet map[tokenHash]*grant

// parseTokens skips blank lines and comments, which start with #. Its errors never
// quote the file, since any word in it may be a secret.
//
// A template whose token was empty leaves name= or prefix= in its place, which must not become
// a secret. But the first release took such a word as a token. So it is refused only in a file
// that the first release refuses too, and otherwise doubtful is the first line with one.
func parseTokens(text string) (t tokenSet, doubtful int, err error) {
	t, ofFirstRelease := tokenSet{}, true
	for i, line := range strings.Split(text, "\n") {
		// Files that were joined have a byte order mark in the middle.
		words := strings.Fields(strings.TrimPrefix(line, "\uFEFF"))
		if comment := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' }); comment >= 0 {
			words = words[:comment]
		}
		if len(words) == 0 {
			continue
		}
		g, err := parseGrant(words)
		if err == nil {
			err = t.add(g, i+1)
		}
		if err != nil {
			return nil, 0, fmt.Errorf("line %d: %w", i+1, err)
		}
		if doubtful == 0 && isOption(words[1]) {
			doubtful = i + 1
		}
		ofFirstRelease = ofFirstRelease && len(words) == 2 && g.role != Monitor
	}
	if doubtful > 0 && !ofFirstRelease {
		return nil, 0, fmt.Errorf("line %d: the token is missing: it must come before name= and prefix=, and cannot begin with them", doubtful)
	}
	return t, doubtful, nil
}

func isOption(word string) bool {
	return strings.HasPrefix(word, "name=") || strings.HasPrefix(word, "prefix=")
}

func (t tokenSet) add(g *grant, line int) error {
	switch was := t[g.hash]; {
	case was == nil:
		if t[g.hash] = g; g.name == "" {
			g.name = fmt.Sprint("line:", line)
		}
	case was.role != g.role:
		return fmt.Errorf("this token already has the role %s", was.role)
	case !slices.Equal(was.prefixes, g.prefixes) || g.name != "" && g.name != was.name:
		return errors.New("this token already has another name or other prefixes: give it one line")
	}
	return nil
}

func parseGrant(words []string) (*grant, error) {
	if len(words) < 2 {
		return nil, errors.New("want two words or more, as " + lineForm)
	}
	g, token := &grant{hash: hashToken(words[1])}, words[1]
	for r := Monitor; r <= Admin; r++ {
		if strings.EqualFold(words[0], r.String()) {
			g.role = r
		}
	}
	switch {
	case g.role == None:
		return nil, errors.New("the first word must be monitor, read, write or admin")
	case len(token) < minTokenChars || len(token) > maxTokenChars:
		return nil, fmt.Errorf("a token must have %d to %d characters", minTokenChars, maxTokenChars)
	case strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' || r == '\'' }):
		return nil, errors.New("a token must be printable ASCII, without quotes")
	}
	for i, word := range words[2:] {
		if err := g.setOption(word); err != nil {
			return nil, fmt.Errorf("word %d: %w", i+3, err)
		}
	}
	g.prefixes = withoutNested(g.prefixes)
	return g, nil
}

func (g *grant) setOption(word string) error {
	if name, ok := strings.CutPrefix(word, "name="); ok {
		return g.setName(name)
	}
	if prefix, ok := strings.CutPrefix(word, "prefix="); ok {
		return g.addPrefix(prefix)
	}
	return errors.New("a line must be " + lineForm)
}

func (g *grant) setName(name string) error {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.@/"
	switch {
	case g.name != "":
		return errors.New("a token has one name")
	case name == "" || len(name) > maxNameChars || strings.Trim(name, allowed) != "":
		return fmt.Errorf("a name must be 1 to %d letters, digits and any of - _ . @ /", maxNameChars)
	}
	g.name = name
	return nil
}

func (g *grant) addPrefix(escaped string) error {
	prefix, err := url.PathUnescape(escaped)
	switch {
	case g.role != Read && g.role != Write:
		return errors.New("only the roles read and write can be limited to prefixes")
	case err != nil || strings.ContainsAny(escaped, `"'`):
		return errors.New("in a prefix, write a percent sign, a quote or a space as % and two hexadecimal digits, such as %25")
	case prefix == "":
		return errors.New("a prefix cannot be empty: leave it out to allow every key")
	case len(g.prefixes) == maxPrefixes:
		return fmt.Errorf("a token may have %d prefixes", maxPrefixes)
	}
	g.prefixes = append(g.prefixes, prefix)
	return nil
}

// withoutNested sorts prefixes, and drops those that begin with another.
func withoutNested(prefixes []string) (outer []string) {
	for _, p := range slices.Sorted(slices.Values(prefixes)) {
		if len(outer) == 0 || !strings.HasPrefix(p, outer[len(outer)-1]) {
			outer = append(outer, p)
		}
	}
	return outer
}
