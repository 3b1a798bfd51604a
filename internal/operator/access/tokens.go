// Package access decides who may use a host's listeners: bearer tokens in
// three roles, TLS, the rule for listeners off loopback, and the checks that
// keep web pages out.
package access

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
)

// A Role is what a token allows. Each role includes those before it.
type Role uint8

const (
	// None is the role of a caller without a valid token.
	None Role = iota
	// Read allows reading data, status and metrics.
	Read
	// Write also allows changing data.
	Write
	// Admin also allows changing the cluster.
	Admin
)

var roleNames = [...]string{None: "none", Read: "read", Write: "write", Admin: "admin"}

// String returns the role's name as a token file spells it.
func (r Role) String() string { return roleNames[r] }

const (
	minTokenChars = 16
	maxTokenChars = 1024
)

// Tokens is a set of bearer tokens. A nil *Tokens gives everyone [Admin].
type Tokens struct {
	// Looking up by hash keeps the time taken independent of how much of a
	// guess is right.
	roles map[[sha256.Size]byte]Role
}

// Role returns what the token allows.
func (t *Tokens) Role(token string) Role {
	if t == nil {
		return Admin
	}
	return t.roles[sha256.Sum256([]byte(token))]
}

// parseTokens parses lines of "ROLE TOKEN". Blank lines and comments, which
// start with #, are skipped. Its errors never quote the file, since any word
// in it may be a secret.
func parseTokens(text string) (*Tokens, error) {
	t := &Tokens{roles: map[[sha256.Size]byte]Role{}}
	for i, line := range strings.Split(text, "\n") {
		// Files that were joined have a byte order mark in the middle.
		words := strings.Fields(strings.TrimPrefix(line, "\uFEFF"))
		for j, word := range words {
			if strings.HasPrefix(word, "#") {
				words = words[:j]
				break
			}
		}
		if len(words) == 0 {
			continue
		}
		if err := t.add(words); err != nil {
			return nil, fmt.Errorf("line %d: %w", i+1, err)
		}
	}
	return t, nil
}

func (t *Tokens) add(words []string) error {
	if len(words) != 2 {
		return fmt.Errorf(`want two words, "ROLE TOKEN", and found %d`, len(words))
	}
	role, token := None, words[1]
	for r := Read; r <= Admin; r++ {
		if strings.EqualFold(words[0], r.String()) {
			role = r
		}
	}
	switch {
	case role == None:
		return errors.New("the first word must be read, write or admin")
	case len(token) < minTokenChars || len(token) > maxTokenChars:
		return fmt.Errorf("a token must have %d to %d characters", minTokenChars, maxTokenChars)
	case strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' || r == '"' || r == '\'' }):
		return errors.New("a token must be printable ASCII, without quotes")
	}
	if was := t.Role(token); was != None && was != role {
		return fmt.Errorf("this token already has the role %s", was)
	}
	t.roles[sha256.Sum256([]byte(token))] = role
	return nil
}
