// Package docs holds the tests of the manual: its Go snippets compile, and its
// links lead somewhere. docs/testing.md says how to write a snippet.
package docs
